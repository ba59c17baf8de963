# FSDP2 on several nodes. On each, add --machine_rank R (from 0) and --main_process_ip with node 0's address.
# Give the trainer shard_size=8 to shard within each node and replicate across them.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
num_machines: 2
num_processes: 16 # over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
