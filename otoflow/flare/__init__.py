"""The only package that imports NVIDIA FLARE. It transports opaque bytes between a coordinator and its sites.

coordinator -- `transport` --> server (`relay`) -- mutual TLS --> site (`executor`) --> `Site.handle_request`
"""
