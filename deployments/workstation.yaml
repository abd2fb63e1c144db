# For fleets/workstation.yaml. No pool is named: NVFP4 needs the RTX 5090, and the small models share the older card.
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
      context: 32768

  - name: embed
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: embed
      checkpoints:
        - source: BAAI/bge-large-en
          gpus: 0.25

  - name: rerank
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: rerank
      checkpoints:
        - source: BAAI/bge-reranker-v2-m3
          gpus: 0.25
      context: 8192

  - name: speech
    route_prefix: null
    import_path: mixfleet:model
    args:
      name: speech
      checkpoints:
        - source: openai/whisper-large-v3-turbo
          gpus: 0.5
