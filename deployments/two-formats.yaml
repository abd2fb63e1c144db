# One name on two generations: NVFP4 goes to Blackwell and FP8 to Ada.
proxy_location: Disabled
applications:
  - name: gateway
    import_path: mixfleet:gateway
  - name: chat
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: chat
      checkpoints:
        - nvidia/Llama-3.1-8B-Instruct-NVFP4
        - nvidia/Llama-3.1-8B-Instruct-FP8
      context: 16384
    deployments:
      - name: model
        user_config:
          replicas: {min: 2, max: 8}
          slo: {ttft_ms: 2000, tpot_ms: 50}
