"""Caption files and dataset folders, in any known format. `discovery.read_captions` reads them all."""
