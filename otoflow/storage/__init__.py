"""Key-value stores on a directory or S3, and the machine-wide file cache."""
