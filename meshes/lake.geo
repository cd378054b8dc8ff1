// An invented lake with an island, in kilometres.
size = 0.45;
count = 28;
For i In {0 : count - 1}
  a = 2 * Pi * i / count;
  r = 1 + 0.10 * Cos(2 * a + 0.6) + 0.09 * Sin(3 * a) + 0.03 * Cos(5 * a);
  Point(1 + i) = {2.6 * r * Cos(a), 1.9 * r * Sin(a), 0, size};
EndFor
For i In {0 : 11}
  a = 2 * Pi * i / 12;
  Point(101 + i) = {0.1 + 0.65 * Cos(a), 0.4 * Sin(a) + 0.12 * Cos(a), 0, size / 2};
EndFor
Spline(1) = {1 : count, 1};
Spline(2) = {101 : 112, 101};
Curve Loop(1) = {1};
Curve Loop(2) = {2};
Plane Surface(1) = {1, 2};
Physical Curve("shore") = {1};
Physical Curve("island") = {2};
Physical Surface("water") = {1};
Mesh.ElementOrder = 2;
