title: The number of semantic alignment blocks
method: agmtr
headers: [Blocks]
columns: [mean, fb_iou]
curve: true
sweep: {blocks: [1, 3, 5, 7, 9]}
