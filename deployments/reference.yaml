# For fleets/reference.yaml. At their minimums these models leave two Ada cards free, which follow the traffic.
# Make a key first: mixfleet keys add ops --admin --file /etc/mixfleet/keys.yaml
proxy_location: Disabled
applications:
  - name: gateway
    import_path: mixfleet:gateway
    args:
      host: 0.0.0.0
      keys: /etc/mixfleet/keys.yaml
      hosts: [ada-1, ada-2]

  - name: large
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: large
      checkpoints:
        - source: nvidia/Qwen3-235B-A22B-NVFP4
          pool: blackwell
          gpus: 4                     # two would hold the weights; the other two add cache
      context: 32768
    deployments:
      - name: model
        user_config:
          slo: {ttft_ms: 5000, tpot_ms: 80}

  - name: chat
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: chat
      checkpoints:
        - source: nvidia/Llama-3.1-70B-Instruct-FP8
          pool: ada
      context: 16384
    deployments:
      - name: model
        user_config:
          replicas: {min: 2, max: 3}
          slo: {ttft_ms: 4000, tpot_ms: 100}

  - name: embed
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: embed
      checkpoints:
        - source: Qwen/Qwen3-Embedding-8B
          pool: ada
      task: embed
      context: 8192
    deployments:
      - name: model
        user_config:
          replicas: {min: 1, max: 3}

  - name: rerank
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: rerank
      checkpoints:
        - source: BAAI/bge-reranker-v2-m3
          pool: ada
          gpus: 0.5
      context: 8192

  - name: speech
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: speech
      checkpoints:
        - source: openai/whisper-large-v3-turbo
          pool: ada
          gpus: 0.5
