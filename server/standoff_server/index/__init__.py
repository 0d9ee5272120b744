"""FAISS indexes, which cache the database's templates for search."""
