"""The S3 store of the platform and of each site: its accounts, the bundled server, or an external one."""
