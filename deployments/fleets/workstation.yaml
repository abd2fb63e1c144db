# One host that kept its old card when it got a new one.
hosts:
  - name: workstation
    gpus:
      - name: RTX 3090
      - name: RTX 5090
