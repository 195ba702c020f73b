"""An ordinary Flower app with FedPFN and a barrier report."""
