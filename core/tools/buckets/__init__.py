"""A bucket of S3 or GCS as a kind of store."""
