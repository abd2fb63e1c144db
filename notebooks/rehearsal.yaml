# In this folder: mixfleet up rehearsal.yaml --fleet fleet.yaml
# The minimums leave one Ada card free. Small batches let a few requests fill a replica,
# and a short idle_s frees a card in seconds.
proxy_location: Disabled
applications:
  - name: gateway
    import_path: mixfleet:gateway

  - name: chat
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: chat
      checkpoints: [./checkpoints/8b-nvfp4, ./checkpoints/8b-fp8]
      context: 8192
      engine:
        args: {max-num-seqs: 4}
    deployments:
      - name: model
        user_config:
          replicas: {idle_s: 3}

  - name: code
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: code
      checkpoints:
        - source: ./checkpoints/8b-fp8
          pool: ada
      context: 8192
      engine:
        args: {max-num-seqs: 4}
    deployments:
      - name: model
        user_config:
          replicas: {idle_s: 3}
