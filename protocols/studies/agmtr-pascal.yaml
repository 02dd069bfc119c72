title: Comparison on PASCAL-5i
quotes: 2
benchmarks: [pascal]
shots: [1, 5]
headers: [Backbone, Method]
grouped: true
columns: [folds, mean]
rows:
  - {cells: [ResNet-50, CyCTR], method: cyctr, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, PFENet], method: pfenet, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, NTRENet], method: ntrenet, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, BAM], method: bam, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, DCPNet], method: dcpnet, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, SCCAN], method: sccan, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-50, HDMNet], method: hdmnet, set: {backbone: resnet50s.gluon_in1k}}
  - {cells: [ResNet-101, CyCTR], method: cyctr, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ResNet-101, PFENet], method: pfenet, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ResNet-101, NTRENet], method: ntrenet, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ResNet-101, BAM], method: bam, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ResNet-101, DCPNet], method: dcpnet, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ResNet-101, SCCAN], method: sccan, set: {backbone: resnet101s.gluon_in1k}}
  - {cells: [ViT-B/16, FPTrans], method: fptrans, set: {backbone: vit_base_patch16_384.augreg_in1k}}
  - {cells: [ViT-B/16, AgMTR], method: agmtr, set: {backbone: vit_base_patch16_384.augreg_in1k}}
  - {cells: [DeiT-B/16, FPTrans], method: fptrans, set: {backbone: deit_base_distilled_patch16_384.fb_in1k}}
  - {cells: [DeiT-B/16, AgMTR], method: agmtr, set: {backbone: deit_base_distilled_patch16_384.fb_in1k}}
