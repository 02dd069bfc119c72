title: The number of supports
method: agmtr
headers: [K]
columns: [folds, mean]
curve: true
# iSAID's six helicopter tiles allow no more than five supports.
sweep: {shots: [1, 2, 3, 5]}
