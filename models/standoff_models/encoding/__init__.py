"""Quality assessment of located people, and their encoding as templates."""
