from fedalign.simulation.object_paths import take_objects as take_objects
