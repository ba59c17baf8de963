# DDP on several nodes. On each, add --machine_rank R (from 0) and --main_process_ip with node 0's address.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
