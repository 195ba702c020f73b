#!/bin/bash
# Start one SuperNode: supernode.sh SUPERLINK_PORT OWN_PORT NUMBER NODES, as in `supernode.sh 9091 9094 0 2`.
#
# The server waits for NODES nodes. Every node needs the whole data set, and a node whose copy differs is refused.
# Add data-root='/path' to the node's config if its copy lies elsewhere. A node runs the code that the server's config
# names, and starts a new process for each message, so rounds are slow.
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
exec flower-supernode --insecure --superlink "127.0.0.1:$1" --port "$2" --node-config "partition-id=$3 num-partitions=$4"
