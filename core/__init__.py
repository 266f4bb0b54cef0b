"""Everything that trains, stores and uses a model. Each folder is a room with one job."""
