"""From a table as people save it to arrays: read, survey, split, fit, encode."""
