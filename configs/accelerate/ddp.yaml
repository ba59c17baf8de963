# DDP on one node: accelerate launch --config_file configs/accelerate/ddp.yaml -m fla.train kda-340m
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8 # one for each GPU; --num_processes overrides it
