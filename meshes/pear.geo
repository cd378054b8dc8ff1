// A pear: two balls joined along the x axis, in curved cells.
SetFactory("OpenCASCADE");
Sphere(1) = {0, 0, 0, 1};
Sphere(2) = {0.9, 0, 0, 0.7};
BooleanUnion(3) = {Volume{1}; Delete;}{Volume{2}; Delete;};
Physical Volume("body") = {3};
Physical Surface("skin") = {Boundary{Volume{3};}};
Mesh.MeshSizeMax = 0.45;
Mesh.ElementOrder = 2;
