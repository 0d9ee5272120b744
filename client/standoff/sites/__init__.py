"""What `standoff watch` adds to the SDK: the site file, alert delivery and metrics."""
