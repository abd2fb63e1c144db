# Two servers with four L40S each, and one with four RTX PRO 6000. See docs/launcher.md.
# Put in your addresses, user and key, and then, from this folder: ray up cluster.yaml
cluster_name: mixfleet

provider:
  type: local
  head_ip: 192.0.2.11 # ada-1
  worker_ips:
    - 192.0.2.12 # ada-2
    - 192.0.2.13 # blackwell

# The head is given a copy of this key, and starts the workers with it.
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/mixfleet

# The launcher copies this machine's ~/.ray/auth_token to each host, and makes one if there is none.
auth_mode: token

file_mounts:
  ~/mixfleet/pyproject.toml: pyproject.toml
  ~/mixfleet/README.md: README.md
  ~/mixfleet/platform: platform
  ~/mixfleet/deployments: deployments
rsync_exclude:
  - __pycache__

setup_commands:
  - python3 -m venv ~/mixfleet/.venv
  - cd ~/mixfleet && .venv/bin/pip install --quiet '.[gpu]'

# No pool is named here, because `mixfleet node` finds each host's cards.
# The first autoscaler knows a host by its address. The second expects one Ray node on each, and the head has two.
head_start_ray_commands:
  - . ~/mixfleet/.venv/bin/activate && mixfleet node --stop
  - >-
    . ~/mixfleet/.venv/bin/activate &&
    RAY_AUTH_TOKEN_PATH=~/.ray/auth_token RAY_enable_autoscaler_v2=0 mixfleet node --head --launcher

worker_start_ray_commands:
  - . ~/mixfleet/.venv/bin/activate && mixfleet node --stop
  - >-
    . ~/mixfleet/.venv/bin/activate &&
    RAY_AUTH_TOKEN_PATH=~/.ray/auth_token mixfleet node --address "$RAY_HEAD_IP:6379"
