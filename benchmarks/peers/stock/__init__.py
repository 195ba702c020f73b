"""The benchmark workloads on Flower and on pfl. Nothing here imports fedalign."""
