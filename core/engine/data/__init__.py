"""Arrays, streams, mixtures and users' own sources, and what any kind of data may use."""
