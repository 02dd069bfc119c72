title: Unlabelled images, given to one trained model; without any, a model trained without AAD
quotes: 8
method: agmtr
headers: [Unlabelled images]
columns: [mean, fb_iou, macs]
curve: true
rows:
  - {cells: [0], set: {aad: false}}
  - {cells: [1], set: {test.unlabelled: 1}}
  - {cells: [2], set: {test.unlabelled: 2}}
  - {cells: [3], set: {test.unlabelled: 3}}
  - {cells: [4], set: {test.unlabelled: 4}}
  - {cells: [5], set: {test.unlabelled: 5}}
  - {cells: [7], set: {test.unlabelled: 7}}
  - {cells: [9], set: {test.unlabelled: 9}}
