# FSDP2 on one node: accelerate launch --config_file configs/accelerate/fsdp.yaml -m fla.train kda-1.3b
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true # false gathers each block once a micro-batch, for more memory
num_machines: 1
num_processes: 8 # one for each GPU; --num_processes overrides it
