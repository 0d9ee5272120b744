"""Reading of the sources that FFmpeg decodes. Importing its modules requires PyAV."""
