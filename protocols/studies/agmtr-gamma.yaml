title: The weight of the agent segmentation loss
quotes: 10
method: agmtr
headers: [γ]
columns: [mean, fb_iou]
curve: true
sweep: {gamma: [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]}
