"""What every framework's callback must do. To add a framework, add a module with a `Subject` to `subjects/`.

Then add its shapes of model to `SHAPES`, and say in `MEETS` whether it has averaging, a stopper and so on.
`subjects/stacks/` has TRL, sentence-transformers, DeepSpeed and FSDP2, for `make compat ARGS=stacks`.
"""
