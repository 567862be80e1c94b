//! The part of ONNX Runtime's C interface that the provider uses, under the header's names.
//!
//! `scripts/checks/provider_header.py` reads this file, and holds each position, type and number to the real header.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_void};

/// Null for success.
pub type Status = *mut OrtStatus;

macro_rules! opaque {
    ($($name:ident)+) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )+};
}

/// A table of ONNX Runtime's functions. Each method gives the function at its position.
macro_rules! table {
    ($table:ident { $($position:literal $name:ident($($parameter:ty),*) $(-> $result:ty)?;)+ }) => {
        #[derive(Clone, Copy, PartialEq)]
        #[repr(transparent)]
        pub struct $table(*const usize);

        // SAFETY: the table never changes, and lives as long as ONNX Runtime does.
        unsafe impl Send for $table {}
        // SAFETY: as above.
        unsafe impl Sync for $table {}

        impl $table {
            $(pub fn $name(self) -> unsafe extern "C" fn($($parameter),*) $(-> $result)? {
                // SAFETY: only ONNX Runtime makes a table, and from version 23 on it has such a function here.
                unsafe { self.0.add($position).cast::<unsafe extern "C" fn($($parameter),*) $(-> $result)?>().read() }
            })+
        }
    };
}

/// A structure of the provider's own functions. It has those up to the last that Ketch fills in.
macro_rules! callbacks {
    ($structure:ident { $($name:ident($($parameter:ty),*) $(-> $result:ty)?;)+ }) => {
        #[derive(Default)]
        #[repr(C)]
        pub struct $structure {
            pub version: u32,
            $(pub $name: Option<unsafe extern "C" fn($($parameter),*) $(-> $result)?>,)+
            /// The optional functions that follow, now or in a later version, all absent.
            pub absent: [[usize; 8]; 8],
        }
    };
}

opaque! {
    OrtEnv OrtEpDevice OrtEpGraphSupportInfo OrtGraph OrtHardwareDevice OrtKernelContext OrtKeyValuePairs OrtLogger
    OrtMemoryDevice OrtMemoryInfo OrtNode OrtNodeComputeContext OrtOpAttr OrtRunOptions OrtSession OrtSessionOptions
    OrtStatus OrtSyncStream OrtTensorTypeAndShapeInfo OrtTypeInfo OrtValue OrtValueInfo
}

pub const ORT_FAIL: c_int = 1;
pub const ORT_INVALID_ARGUMENT: c_int = 2;
pub const ORT_NOT_IMPLEMENTED: c_int = 9;
pub const ORT_LOGGING_LEVEL_INFO: c_int = 1;
pub const ORT_LOGGING_LEVEL_WARNING: c_int = 2;
pub const ORT_OP_ATTR_INT: c_int = 1;
pub const ORT_OP_ATTR_INTS: c_int = 2;
pub const ORT_OP_ATTR_FLOAT: c_int = 3;
pub const ORT_OP_ATTR_FLOATS: c_int = 4;
pub const ORT_OP_ATTR_STRING: c_int = 5;
pub const ORT_OP_ATTR_STRINGS: c_int = 6;
pub const ORT_OP_ATTR_GRAPH: c_int = 7;
pub const ORT_OP_ATTR_TENSOR: c_int = 8;
pub const ONNX_TYPE_TENSOR: c_int = 1;
pub const ONNX_TYPE_SEQUENCE: c_int = 2;
pub const ONNX_TYPE_OPTIONAL: c_int = 6;
pub const OrtDeviceAllocator: c_int = 0;
pub const OrtDeviceMemoryType_DEFAULT: c_int = 0;
pub const OrtHardwareDeviceType_CPU: c_int = 0;
pub const OrtHardwareDeviceType_GPU: c_int = 1;
pub const OrtMemoryInfoDeviceType_CPU: c_int = 0;
pub const OrtMemoryInfoDeviceType_GPU: c_int = 1;

table! { OrtApiBase {
    0 GetApi(u32) -> OrtApi;
    1 GetVersionString() -> *const c_char;
}}

table! { OrtApi {
    0 CreateStatus(c_int, *const c_char) -> Status;
    1 GetErrorCode(*const OrtStatus) -> c_int;
    2 GetErrorMessage(*const OrtStatus) -> *const c_char;
    3 CreateEnv(c_int, *const c_char, *mut *mut OrtEnv) -> Status;
    8 CreateSessionFromArray(*const OrtEnv, *const c_void, usize, *const OrtSessionOptions, *mut *mut OrtSession)
        -> Status;
    9 Run(*mut OrtSession, *const OrtRunOptions, *const *const c_char, *const *const OrtValue, usize,
        *const *const c_char, usize, *mut *mut OrtValue) -> Status;
    10 CreateSessionOptions(*mut *mut OrtSessionOptions) -> Status;
    49 CreateTensorWithDataAsOrtValue(*const OrtMemoryInfo, *mut c_void, usize, *const i64, usize, c_int,
        *mut *mut OrtValue) -> Status;
    55 CastTypeInfoToTensorInfo(*const OrtTypeInfo, *mut *const OrtTensorTypeAndShapeInfo) -> Status;
    56 GetOnnxTypeFromTypeInfo(*const OrtTypeInfo, *mut c_int) -> Status;
    60 GetTensorElementType(*const OrtTensorTypeAndShapeInfo, *mut c_int) -> Status;
    61 GetDimensionsCount(*const OrtTensorTypeAndShapeInfo, *mut usize) -> Status;
    62 GetDimensions(*const OrtTensorTypeAndShapeInfo, *mut i64, usize) -> Status;
    65 GetTensorTypeAndShape(*const OrtValue, *mut *mut OrtTensorTypeAndShapeInfo) -> Status;
    69 CreateCpuMemoryInfo(c_int, c_int, *mut *mut OrtMemoryInfo) -> Status;
    90 KernelContext_GetInput(*const OrtKernelContext, usize, *mut *const OrtValue) -> Status;
    91 KernelContext_GetOutput(*mut OrtKernelContext, usize, *const i64, usize, *mut *mut OrtValue) -> Status;
    92 ReleaseEnv(*mut OrtEnv);
    93 ReleaseStatus(*mut OrtStatus);
    94 ReleaseMemoryInfo(*mut OrtMemoryInfo);
    95 ReleaseSession(*mut OrtSession);
    96 ReleaseValue(*mut OrtValue);
    99 ReleaseTensorTypeAndShapeInfo(*mut OrtTensorTypeAndShapeInfo);
    100 ReleaseSessionOptions(*mut OrtSessionOptions);
    247 Logger_LogMessage(*const OrtLogger, c_int, *const c_char, *const c_char, c_int, *const c_char) -> Status;
    272 ReadOpAttr(*const OrtOpAttr, c_int, *mut c_void, usize, *mut usize) -> Status;
    279 AddExternalInitializersFromFilesInMemory(*mut OrtSessionOptions, *const *const c_char, *const *mut c_char,
        *const usize, usize) -> Status;
    289 GetValueInfoName(*const OrtValueInfo, *mut *const c_char) -> Status;
    290 GetValueInfoTypeInfo(*const OrtValueInfo, *mut *const OrtTypeInfo) -> Status;
    295 CreateKeyValuePairs(*mut *mut OrtKeyValuePairs);
    296 AddKeyValuePair(*mut OrtKeyValuePairs, *const c_char, *const c_char);
    297 GetKeyValue(*const OrtKeyValuePairs, *const c_char) -> *const c_char;
    298 GetKeyValuePairs(*const OrtKeyValuePairs, *mut *const *const c_char, *mut *const *const c_char, *mut usize);
    300 ReleaseKeyValuePairs(*mut OrtKeyValuePairs);
    307 HardwareDevice_Type(*const OrtHardwareDevice) -> c_int;
    308 HardwareDevice_VendorId(*const OrtHardwareDevice) -> u32;
    317 GetEpApi() -> OrtEpApi;
    318 GetTensorSizeInBytes(*const OrtValue, *mut usize) -> Status;
    320 CreateMemoryInfo_V2(*const c_char, c_int, u32, i32, c_int, usize, c_int, *mut *mut OrtMemoryInfo) -> Status;
    326 ValueInfo_GetInitializerValue(*const OrtValueInfo, *mut *const OrtValue) -> Status;
    331 ValueInfo_IsConstantInitializer(*const OrtValueInfo, *mut bool) -> Status;
    332 ValueInfo_IsFromOuterScope(*const OrtValueInfo, *mut bool) -> Status;
    335 Graph_GetOnnxIRVersion(*const OrtGraph, *mut i64) -> Status;
    336 Graph_GetNumOperatorSets(*const OrtGraph, *mut usize) -> Status;
    337 Graph_GetOperatorSets(*const OrtGraph, *mut *const c_char, *mut i64, usize) -> Status;
    338 Graph_GetNumInputs(*const OrtGraph, *mut usize) -> Status;
    339 Graph_GetInputs(*const OrtGraph, *mut *const OrtValueInfo, usize) -> Status;
    340 Graph_GetNumOutputs(*const OrtGraph, *mut usize) -> Status;
    341 Graph_GetOutputs(*const OrtGraph, *mut *const OrtValueInfo, usize) -> Status;
    342 Graph_GetNumInitializers(*const OrtGraph, *mut usize) -> Status;
    343 Graph_GetInitializers(*const OrtGraph, *mut *const OrtValueInfo, usize) -> Status;
    344 Graph_GetNumNodes(*const OrtGraph, *mut usize) -> Status;
    345 Graph_GetNodes(*const OrtGraph, *mut *const OrtNode, usize) -> Status;
    346 Graph_GetParentNode(*const OrtGraph, *mut *const OrtNode) -> Status;
    349 Node_GetName(*const OrtNode, *mut *const c_char) -> Status;
    350 Node_GetOperatorType(*const OrtNode, *mut *const c_char) -> Status;
    351 Node_GetDomain(*const OrtNode, *mut *const c_char) -> Status;
    353 Node_GetNumInputs(*const OrtNode, *mut usize) -> Status;
    354 Node_GetInputs(*const OrtNode, *mut *const OrtValueInfo, usize) -> Status;
    355 Node_GetNumOutputs(*const OrtNode, *mut usize) -> Status;
    356 Node_GetOutputs(*const OrtNode, *mut *const OrtValueInfo, usize) -> Status;
    357 Node_GetNumImplicitInputs(*const OrtNode, *mut usize) -> Status;
    358 Node_GetImplicitInputs(*const OrtNode, *mut *const OrtValueInfo, usize) -> Status;
    359 Node_GetNumAttributes(*const OrtNode, *mut usize) -> Status;
    360 Node_GetAttributes(*const OrtNode, *mut *const OrtOpAttr, usize) -> Status;
    362 OpAttr_GetTensorAttributeAsOrtValue(*const OrtOpAttr, *mut *mut OrtValue) -> Status;
    363 OpAttr_GetType(*const OrtOpAttr, *mut c_int) -> Status;
    364 OpAttr_GetName(*const OrtOpAttr, *mut *const c_char) -> Status;
    365 Node_GetNumSubgraphs(*const OrtNode, *mut usize) -> Status;
    366 Node_GetSubgraphs(*const OrtNode, *mut *const OrtGraph, usize, *mut *const c_char) -> Status;
    368 Node_GetEpName(*const OrtNode, *mut *const c_char) -> Status;
    378 GetTensorData(*const OrtValue, *mut *const c_void) -> Status;
    379 GetSessionOptionsConfigEntries(*const OrtSessionOptions, *mut *mut OrtKeyValuePairs) -> Status;
}}

table! { OrtEpApi {
    0 CreateEpDevice(*mut OrtEpFactory, *const OrtHardwareDevice, *const OrtKeyValuePairs, *const OrtKeyValuePairs,
        *mut *mut OrtEpDevice) -> Status;
    2 EpGraphSupportInfo_AddNodesToFuse(*mut OrtEpGraphSupportInfo, *const *const OrtNode, usize,
        *const OrtNodeFusionOptions) -> Status;
    5 EpDevice_AddAllocatorInfo(*mut OrtEpDevice, *const OrtMemoryInfo) -> Status;
    6 MemoryInfo_GetMemoryDevice(*const OrtMemoryInfo) -> *const OrtMemoryDevice;
    7 Value_GetMemoryDevice(*const OrtValue) -> *const OrtMemoryDevice;
    9 MemoryDevice_GetDeviceType(*const OrtMemoryDevice) -> c_int;
    11 MemoryDevice_GetVendorId(*const OrtMemoryDevice) -> u32;
    12 MemoryDevice_GetDeviceId(*const OrtMemoryDevice) -> u32;
}}

#[repr(C)]
pub struct OrtNodeFusionOptions {
    pub ort_version_supported: u32,
    pub drop_constant_initializers: bool,
}

callbacks! { OrtEpFactory {
    GetName(*const OrtEpFactory) -> *const c_char;
    GetVendor(*const OrtEpFactory) -> *const c_char;
    GetSupportedDevices(*mut OrtEpFactory, *const *const OrtHardwareDevice, usize, *mut *mut OrtEpDevice, usize,
        *mut usize) -> Status;
    CreateEp(*mut OrtEpFactory, *const *const OrtHardwareDevice, *const *const OrtKeyValuePairs, usize,
        *const OrtSessionOptions, *const OrtLogger, *mut *mut OrtEp) -> Status;
    ReleaseEp(*mut OrtEpFactory, *mut OrtEp);
    GetVendorId(*const OrtEpFactory) -> u32;
    GetVersion(*const OrtEpFactory) -> *const c_char;
    ValidateCompiledModelCompatibilityInfo(*mut OrtEpFactory, *const *const OrtHardwareDevice, usize, *const c_char,
        *mut c_int) -> Status;
    CreateAllocator(*mut OrtEpFactory, *const OrtMemoryInfo, *const OrtKeyValuePairs, *mut *mut OrtAllocator) -> Status;
    ReleaseAllocator(*mut OrtEpFactory, *mut OrtAllocator);
    CreateDataTransfer(*mut OrtEpFactory, *mut *mut OrtDataTransferImpl) -> Status;
    IsStreamAware(*const OrtEpFactory) -> bool;
}}

callbacks! { OrtEp {
    GetName(*const OrtEp) -> *const c_char;
    GetCapability(*mut OrtEp, *const OrtGraph, *mut OrtEpGraphSupportInfo) -> Status;
    Compile(*mut OrtEp, *mut *const OrtGraph, *mut *const OrtNode, usize, *mut *mut OrtNodeComputeInfo,
        *mut *mut OrtNode) -> Status;
    ReleaseNodeComputeInfos(*mut OrtEp, *mut *mut OrtNodeComputeInfo, usize);
    GetPreferredDataLayout(*mut OrtEp, *mut c_int) -> Status;
    ShouldConvertDataLayoutForOp(*mut OrtEp, *const c_char, *const c_char, c_int, *mut c_int) -> Status;
    SetDynamicOptions(*mut OrtEp, *const *const c_char, *const *const c_char, usize) -> Status;
    OnRunStart(*mut OrtEp, *const OrtRunOptions) -> Status;
    OnRunEnd(*mut OrtEp, *const OrtRunOptions, bool) -> Status;
}}

callbacks! { OrtNodeComputeInfo {
    CreateState(*mut OrtNodeComputeInfo, *mut OrtNodeComputeContext, *mut *mut c_void) -> Status;
    Compute(*mut OrtNodeComputeInfo, *mut c_void, *mut OrtKernelContext) -> Status;
    ReleaseState(*mut OrtNodeComputeInfo, *mut c_void);
}}

callbacks! { OrtAllocator {
    Alloc(*mut OrtAllocator, usize) -> *mut c_void;
    Free(*mut OrtAllocator, *mut c_void);
    Info(*const OrtAllocator) -> *const OrtMemoryInfo;
    Reserve(*mut OrtAllocator, usize) -> *mut c_void;
}}

callbacks! { OrtDataTransferImpl {
    Release(*mut OrtDataTransferImpl);
    CanCopy(*const OrtDataTransferImpl, *const OrtMemoryDevice, *const OrtMemoryDevice) -> bool;
    CopyTensors(*mut OrtDataTransferImpl, *mut *const OrtValue, *mut *mut OrtValue, *mut *mut OrtSyncStream, usize)
        -> Status;
}}

impl OrtApi {
    /// `GetApi` gives such a table for a version that it lacks.
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }
}
