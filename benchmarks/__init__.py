"""Speed and memory, as ratios from one run. `./run bench --help` lists the parts."""
