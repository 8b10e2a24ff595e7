# The quickstart on FSDP2, which takes any causal model of transformers in model.path.
defaults: [quickstart, _self_]
actor:
  backend: fsdp2
