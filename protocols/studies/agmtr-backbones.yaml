title: AgMTR's backbone
quotes: 11
method: agmtr
shots: [1, 5]
headers: ["#", Backbone]
columns: [mean, fb_iou, fps]
rows:
  - {cells: [(a), ViT-S/16], set: {backbone: vit_small_patch16_224.augreg_in21k_ft_in1k}}
  - {cells: [(b), ViT-B/16], set: {backbone: vit_base_patch16_384.augreg_in1k}}
  - {cells: [(c), DeiT-T/16], set: {backbone: deit_tiny_distilled_patch16_224.fb_in1k}}
  - {cells: [(d), DeiT-S/16], set: {backbone: deit_small_distilled_patch16_224.fb_in1k}}
  - {cells: [(e), DeiT-B/16], set: {backbone: deit_base_distilled_patch16_384.fb_in1k}}
