"""`compile=True`. Dynamo captures and guards the user's code, and Inductor compiles our engine on its graph.

A `call` takes one of the `steps` through a `script`, of whose `capture` a `program` compiles a `replay`.
"""
