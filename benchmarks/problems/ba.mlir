// A camera is an axis-angle rotation (3), a centre (3), a focal length, a principal point (2) and
// two coefficients of radial distortion.
!camera = tensor<11xf64>
!cameras = tensor<?x11xf64>
!points = tensor<?x3xf64>
!v3 = tensor<3xf64>
!v2 = tensor<2xf64>

func.func private @components(%v: !v3) -> (f64, f64, f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %x = tensor.extract %v[%c0] : !v3
  %y = tensor.extract %v[%c1] : !v3
  %z = tensor.extract %v[%c2] : !v3
  return %x, %y, %z : f64, f64, f64
}

func.func private @dot(%a: !v3, %b: !v3) -> f64 {
  %products = arith.mulf %a, %b : !v3
  %x, %y, %z = func.call @components(%products) : (!v3) -> (f64, f64, f64)
  %xy = arith.addf %x, %y : f64
  %sum = arith.addf %xy, %z : f64
  return %sum : f64
}

func.func private @cross(%a: !v3, %b: !v3) -> !v3 {
  %ax, %ay, %az = func.call @components(%a) : (!v3) -> (f64, f64, f64)
  %bx, %by, %bz = func.call @components(%b) : (!v3) -> (f64, f64, f64)
  %a_yzx = tensor.from_elements %ay, %az, %ax : !v3
  %a_zxy = tensor.from_elements %az, %ax, %ay : !v3
  %b_yzx = tensor.from_elements %by, %bz, %bx : !v3
  %b_zxy = tensor.from_elements %bz, %bx, %by : !v3
  %plus = arith.mulf %a_yzx, %b_zxy : !v3
  %minus = arith.mulf %a_zxy, %b_yzx : !v3
  %result = arith.subf %plus, %minus : !v3
  return %result : !v3
}

func.func private @scale(%factor: f64, %v: !v3) -> !v3 {
  %factors = tensor.splat %factor : !v3
  %result = arith.mulf %factors, %v : !v3
  return %result : !v3
}

// Rodrigues' formula, or its first-order form where there is no axis.
func.func private @rotate(%rotation: !v3, %v: !v3) -> !v3 {
  %zero = arith.constant 0.0 : f64
  %one = arith.constant 1.0 : f64
  %square = func.call @dot(%rotation, %rotation) : (!v3, !v3) -> f64
  %turns = arith.cmpf one, %square, %zero : f64
  %result = scf.if %turns -> !v3 {
    %angle = math.sqrt %square : f64
    %cos = math.cos %angle : f64
    %sin = math.sin %angle : f64
    %inverse = arith.divf %one, %angle : f64
    %axis = func.call @scale(%inverse, %rotation) : (f64, !v3) -> !v3
    %normal = func.call @cross(%axis, %v) : (!v3, !v3) -> !v3
    %height = func.call @dot(%axis, %v) : (!v3, !v3) -> f64
    %versine = arith.subf %one, %cos : f64
    %lift = arith.mulf %height, %versine : f64
    %kept = func.call @scale(%cos, %v) : (f64, !v3) -> !v3
    %across = func.call @scale(%sin, %normal) : (f64, !v3) -> !v3
    %along = func.call @scale(%lift, %axis) : (f64, !v3) -> !v3
    %turned = arith.addf %kept, %across : !v3
    %rotated = arith.addf %turned, %along : !v3
    scf.yield %rotated : !v3
  } else {
    %normal = func.call @cross(%rotation, %v) : (!v3, !v3) -> !v3
    %rotated = arith.addf %v, %normal : !v3
    scf.yield %rotated : !v3
  }
  return %result : !v3
}

// weight * (where the camera sees the point - feature)
func.func private @reprojection(%camera: !camera, %point: !v3, %weight: f64, %feature: !v2) -> !v2 {
  %c6 = arith.constant 6 : index
  %c9 = arith.constant 9 : index
  %c10 = arith.constant 10 : index
  %one = arith.constant 1.0 : f64
  %rotation = tensor.extract_slice %camera[0] [3] [1] : !camera to !v3
  %centre = tensor.extract_slice %camera[3] [3] [1] : !camera to !v3
  %focal = tensor.extract %camera[%c6] : !camera
  %principal = tensor.extract_slice %camera[7] [2] [1] : !camera to !v2
  %k1 = tensor.extract %camera[%c9] : !camera
  %k2 = tensor.extract %camera[%c10] : !camera

  %relative = arith.subf %point, %centre : !v3
  %seen = func.call @rotate(%rotation, %relative) : (!v3, !v3) -> !v3
  %x, %y, %z = func.call @components(%seen) : (!v3) -> (f64, f64, f64)
  %u = arith.divf %x, %z : f64
  %v = arith.divf %y, %z : f64
  %uu = arith.mulf %u, %u : f64
  %vv = arith.mulf %v, %v : f64
  %r2 = arith.addf %uu, %vv : f64
  %quartic = arith.mulf %k2, %r2 : f64
  %slope = arith.addf %k1, %quartic : f64
  %excess = arith.mulf %slope, %r2 : f64
  %distortion = arith.addf %one, %excess : f64
  %zoom = arith.mulf %focal, %distortion : f64

  %plane = tensor.from_elements %u, %v : !v2
  %zooms = tensor.splat %zoom : !v2
  %weights = tensor.splat %weight : !v2
  %zoomed = arith.mulf %zooms, %plane : !v2
  %pixel = arith.addf %zoomed, %principal : !v2
  %error = arith.subf %pixel, %feature : !v2
  %result = arith.mulf %weights, %error : !v2
  return %result : !v2
}

func.func private @weight_error(%weight: f64) -> f64 {
  %one = arith.constant 1.0 : f64
  %square = arith.mulf %weight, %weight : f64
  %result = arith.subf %one, %square : f64
  return %result : f64
}

func.func private @look_up(%cameras: !cameras, %points: !points, %c: index, %p: index)
    -> (!camera, !v3) {
  %camera = tensor.extract_slice %cameras[%c, 0] [1, 11] [1, 1] : !cameras to !camera
  %point = tensor.extract_slice %points[%p, 0] [1, 3] [1, 1] : !points to !v3
  return %camera, %point : !camera, !v3
}

// The residuals of one observation: camera c saw point p at `feature`.
func.func private @residuals(%cameras: !cameras, %points: !points,
                             %c: index, %p: index, %weight: f64, %feature: !v2) -> (!v2, f64) {
  %camera, %point = func.call @look_up(%cameras, %points, %c, %p)
      : (!cameras, !points, index, index) -> (!camera, !v3)
  %error = func.call @reprojection(%camera, %point, %weight, %feature)
      : (!camera, !v3, f64, !v2) -> !v2
  %weight_error = func.call @weight_error(%weight) : (f64) -> f64
  return %error, %weight_error : !v2, f64
}

// Their derivatives: both rows of the 2 x 15 block in one reverse pass, and one more entry.
func.func private @block(%cameras: !cameras, %points: !points,
                         %c: index, %p: index, %weight: f64, %feature: !v2)
    -> (tensor<2x11xf64>, tensor<2x3xf64>, !v2, f64) {
  %one = arith.constant 1.0 : f64
  %identity = arith.constant dense<[[1.0, 0.0], [0.0, 1.0]]> : tensor<2x2xf64>
  %camera, %point = func.call @look_up(%cameras, %points, %c, %p)
      : (!cameras, !points, index, index) -> (!camera, !v3)
  %d:3 = enzyme.autodiff @reprojection(%camera, %point, %weight, %feature, %identity) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>,
                #enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>], width = 2
  } : (!camera, !v3, f64, !v2, tensor<2x2xf64>) -> (tensor<2x11xf64>, tensor<2x3xf64>, !v2)
  %dweight = enzyme.autodiff @weight_error(%weight, %one) {
    activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, f64) -> f64
  return %d#0, %d#1, %d#2, %dweight : tensor<2x11xf64>, tensor<2x3xf64>, !v2, f64
}

// The batches below share the cameras and points. Their extent is dynamic: it is that of %c.
func.func @primal(%cameras: !cameras, %points: !points, %c: tensor<?xindex>, %p: tensor<?xindex>,
                  %weights: tensor<?xf64>, %features: tensor<?x2xf64>)
    -> (tensor<?x2xf64>, tensor<?xf64>) {
  %r:2 = enzyme.batch @residuals(%cameras, %points, %c, %p, %weights, %features) {
    batch_shape = array<i64: -9223372036854775808>
  } : (!cameras, !points, tensor<?xindex>, tensor<?xindex>, tensor<?xf64>, tensor<?x2xf64>)
      -> (tensor<?x2xf64>, tensor<?xf64>)
  return %r#0, %r#1 : tensor<?x2xf64>, tensor<?xf64>
}

func.func @jacobian(%cameras: !cameras, %points: !points, %c: tensor<?xindex>, %p: tensor<?xindex>,
                    %weights: tensor<?xf64>, %features: tensor<?x2xf64>)
    -> (tensor<?x2x11xf64>, tensor<?x2x3xf64>, tensor<?x2xf64>, tensor<?xf64>) {
  %d:4 = enzyme.batch @block(%cameras, %points, %c, %p, %weights, %features) {
    batch_shape = array<i64: -9223372036854775808>
  } : (!cameras, !points, tensor<?xindex>, tensor<?xindex>, tensor<?xf64>, tensor<?x2xf64>)
      -> (tensor<?x2x11xf64>, tensor<?x2x3xf64>, tensor<?x2xf64>, tensor<?xf64>)
  return %d#0, %d#1, %d#2, %d#3
      : tensor<?x2x11xf64>, tensor<?x2x3xf64>, tensor<?x2xf64>, tensor<?xf64>
}
