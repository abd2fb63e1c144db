# The hosts of the notebooks' rehearsal.
hosts:
  - name: ada
    gpus: [{name: L40S, count: 3}]
  - name: blackwell
    gpus: [{name: RTX PRO 6000}]
