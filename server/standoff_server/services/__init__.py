"""Operations on stored data, shared by handlers and maintenance. They block, so run in threads."""
