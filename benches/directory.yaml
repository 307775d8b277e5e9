# The task of directory.py, for every command.
task:
  name: custom
  brief: false
  environment_factory: benches/directory.py:Directory
  max_tool_calling_iterations: 4
  checker: exact
  instructions: ""
sampling: {length: 36}
