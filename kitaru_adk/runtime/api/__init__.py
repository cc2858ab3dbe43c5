"""What flows call: `@flow`, `@checkpoint`, `wait`, `log`, and the handle of an execution."""
