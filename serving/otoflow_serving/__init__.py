"""The KServe endpoint, its web page and the deployer. Nothing here loads TensorFlow."""
