# Two servers with four L40S each, and a newer one with four RTX PRO 6000.
hosts:
  - name: ada
    count: 2
    gpus:
      - name: L40S
        count: 4
  - name: blackwell
    gpus:
      - name: RTX PRO 6000
        count: 4
