#!/bin/bash
# Start Flower's SuperLink on loopback: superlink.sh PORT
#
# Then start each node with supernode.sh, copy config.toml to ~/.flwr/, and in a clone of fedalign run:
#
#   flwr run . mine --stream --run-config "experiment='quickstart' out='/data/runs/deployed'"
#
# --insecure is for loopback only. Between machines use TLS, which we have not tested: give the SuperLink
# --ssl-ca-certfile, --ssl-certfile and --ssl-keyfile, give each SuperNode --root-certificates, and put
# root-certificates in place of `insecure` in config.toml.
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
exec flower-superlink --insecure --host 127.0.0.1 --port "${1:-9091}"
