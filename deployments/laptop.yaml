# mixfleet up deployments/laptop.yaml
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
        - source: HuggingFaceTB/SmolLM2-135M-Instruct
          pool: cpu
