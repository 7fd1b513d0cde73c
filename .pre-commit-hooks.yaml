- id: stagelift-check
  name: stagelift check
  description: Find control flow that tracing or staging will reject.
  entry: stagelift check
  language: python
  types: [python]
  require_serial: true  # It runs its own processes.
