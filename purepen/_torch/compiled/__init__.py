"""`compile=True`. Dynamo captures and guards the user's code, and Inductor compiles our engine on its graph.

script.py    what Dynamo follows: a call's passes and the user's loss, between marks
capture.py   runs that under Dynamo's guards, and captures it again when they fail
replay.py    Dynamo's graph as a critic and a loss, pure functions of tensors
program.py   the engine on those: run once, traced, compiled and checked
steps.py     from what that gives to a call's result
call.py      which script serves a call
"""
