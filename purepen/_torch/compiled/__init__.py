"""`compile=True`. Dynamo captures and guards the user's code, and Inductor compiles our engine on its graph.

`script.py` is the code that Dynamo follows, and `capture.py` keeps its graphs. `replay.py` runs one such
graph as a critic, and `program.py` compiles the engine on that. `call.py` and `callers.py` run the result.
"""
