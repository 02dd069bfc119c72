title: The number of agents
method: agmtr
headers: [Agents]
columns: [mean, fb_iou]
curve: true
sweep: {agents: [1, 3, 5, 7, 9]}
