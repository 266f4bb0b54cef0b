"""Tables: reading them, models for them, and the recipe that `init` drafts."""
