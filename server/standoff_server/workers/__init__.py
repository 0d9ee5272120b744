"""The pool of worker processes that run the models, its protocol and its fair queue."""
