title: The attention and the feed-forward block of APM's TEM
method: apm
benchmarks: [pascal]
headers: [TEM]
columns: [mean, parameters, macs]
rows:
  - {cells: [SA], set: {tem_attention: self, tem_feed_forward: mlp}}
  - {cells: [SAM], set: {tem_attention: modulation, tem_feed_forward: mlp}}
  - {cells: [MSLA+MLP], set: {tem_feed_forward: mlp}}
  - {cells: [MSLA+INN]}
