"""The code that runs in worker processes.

A job is a module-level function whose first parameter is the `WorkerContext`. Its arguments and
result must pickle. The API process imports these modules to submit their functions, so importing
one must not load an inference runtime.
"""
