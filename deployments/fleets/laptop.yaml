# A host with no GPU, which forms the pool `cpu`.
hosts:
  - name: laptop
